"""Reading commands and counting connections, without a server."""

import random
import tracemalloc

import pytest

from capward.errors import Refusal, RefusedError
from capward.mesh.policy.authority import Authority
from capward.mesh.protocol.limits import PAYLOAD_BYTES
from capward_payloads.port import capacity, resp
from capward_payloads.port.resp import CommandReader, Error, ProtocolError
from tests.payloads.peers import packed


def read(data, step, *, logged_in=True):
    """The commands, and the most bytes that the reader held between two feeds."""
    reader, commands, most = CommandReader(), [], 0
    for start in range(0, len(data), step):
        reader.feed(data[start : start + step])
        while (command := reader.take(logged_in=logged_in)) is not None:
            commands.append(command)
        most = max(most, len(reader))
    return commands, most


def some_commands(chance):
    words = [b"", b"\r\n", b"*1\r\n", b"$-1\r\n", b"\xff\x00", b"GET", chance.randbytes(300)]
    return [chance.choices(words, k=chance.randint(1, 5)) for _ in range(chance.randint(1, 5))]


def test_commands_are_read_however_their_bytes_are_split():
    chance = random.Random(1)
    for _ in range(300):
        commands = some_commands(chance)
        data = b"".join(packed(*command) for command in commands)
        assert read(data, chance.choice([1, 2, 7, 100, 10_000]))[0] == commands


def test_damaged_bytes_give_an_error_or_exactly_the_commands_that_they_spell():
    chance, errors = random.Random(2), 0
    for _ in range(3000):
        data = bytearray(b"".join(packed(*command) for command in some_commands(chance)))
        at = chance.randrange(min(len(data), 40))
        data[at : at + chance.randint(0, 2)] = bytes(chance.choices(b"*$%-:09\r\n", k=2))
        try:
            commands, _ = read(bytes(data), chance.choice([3, 10_000]))
        except ProtocolError:
            errors += 1
        else:
            assert data.startswith(b"".join(packed(*command) for command in commands))
    assert 0 < errors < 3000


@pytest.mark.parametrize(
    ("data", "logged_in", "cause"),
    [
        (b"*999999999\r\n", True, "at most 100000 arguments"),
        (b"*17\r\n", False, "at most 16 arguments before the login"),
        (b"*1\r\n$5000\r\n", False, "log in before"),
        (b"*1\r\n$999999999999\r\n", True, "the limit is 2 MiB"),
        (b"*1\r\n*1\r\n", True, "array of bulk strings"),
        (b"*1\r\n%999999999\r\n", True, "array of bulk strings"),
        (b"*-1\r\n", True, "array of bulk strings"),
        (b"*0\r\n", True, "array of bulk strings"),
        (b"*" + b"1" * 13, True, "array of bulk strings"),
        (b"GET / HTTP/1.1\r\n", True, "array of bulk strings"),
        (b"*1\r\n$1\r\nab\r\n", True, "longer than its header"),
    ],
)
def test_a_header_past_the_limits_ends_the_connection(data, logged_in, cause):
    with pytest.raises(ProtocolError, match=cause):
        read(data, 1, logged_in=logged_in)


def test_nothing_is_allocated_for_what_is_only_declared():
    tracemalloc.start()
    read(b"*100000\r\n$2000000\r\nx", 100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000


def test_a_value_that_is_too_large_is_passed_over_without_being_kept():
    data = packed("SET", "k", b"x" * (PAYLOAD_BYTES + 1), "EX", "5") + packed("PING")
    (refusal, after), most = read(data, 4096)
    assert isinstance(refusal, Refusal)
    assert (refusal.code, after) == ("payload_too_large", [b"PING"])
    assert most < 100


def test_an_error_stays_on_one_line():
    assert resp.encode(Error("ERR a\r\n+OK\nb"), 2) == b"-ERR a +OK b\r\n"


def test_the_address_with_most_strangers_gives_way():
    strangers = capacity.Strangers(3)
    assert [strangers.add(name, name[0]) for name in ("a1", "b1", "b2")] == [None] * 3
    assert [strangers.add(name, name[0]) for name in ("b3", "c1")] == ["b1", "b2"]
    strangers.remove("a1")
    assert strangers.add("b4", "b") is None


def test_the_last_connections_are_kept_for_parties_that_have_few():
    room, authority = capacity.Capacity(100), Authority()
    for _ in range(90):
        room.enter(("tenant", "busy"), authority)
    with pytest.raises(RefusedError, match="limit of 90"):
        room.enter(("tenant", "busy"), authority)
    for number in range(10):
        room.enter(("worker", f"w{number}"), authority)
    with pytest.raises(RefusedError, match="limit of 100"):
        room.enter(("worker", "late"), authority)
    room.leave(("worker", "w0"))
    room.enter(("worker", "late"), authority)


def test_a_worker_has_a_limit_of_its_own():
    room, authority = capacity.Capacity(capacity.CONNECTIONS), Authority()
    for _ in range(capacity.WORKER_CONNECTIONS):
        room.enter(("worker", "w"), authority)
    with pytest.raises(RefusedError, match="a worker may have 1000"):
        room.enter(("worker", "w"), authority)


def test_one_partys_memory_costs_another_nothing():
    room = capacity.Capacity(100)
    with pytest.raises(RefusedError, match="256 MiB"):
        room.hold(("tenant", "a"), capacity.HOLDER_BYTES + 1)
    room.hold(("tenant", "b"), capacity.HOLDER_BYTES)
    room.hold(("tenant", "a"), -capacity.HOLDER_BYTES)
    room.hold(("tenant", "a"), PAYLOAD_BYTES)
