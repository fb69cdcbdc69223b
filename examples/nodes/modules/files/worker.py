"""The program that each node runs. Its id, pool and logins come from the environment."""

from capward.worker import Worker

worker = Worker()


@worker.job("job.greet")
def greet(payload: dict) -> dict:
    return {"greeting": f"Hello, {payload['name']}!"}


if __name__ == "__main__":
    worker.run()
