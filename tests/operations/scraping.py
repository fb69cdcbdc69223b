"""Reading metrics as Prometheus would."""

from prometheus_client.parser import text_string_to_metric_families


class Scrape:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        assert response.headers["content-type"].startswith("text/plain")
        self.text = response.text
        families = text_string_to_metric_families(self.text)
        self.samples = [sample for family in families for sample in family.samples]
        series = [(each.name, *sorted(each.labels.items())) for each in self.samples]
        assert len(series) == len(set(series))

    def find(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def sum(self, name, **labels):
        """None if there is no such series."""
        found = self.find(f"capward_{name}", **labels)
        return sum(sample.value for sample in found) if found else None


def scrape(http):
    return Scrape(http.get("/metrics"))
