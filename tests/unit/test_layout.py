"""The shared memory: C and Python agree on it, and its queues lose nothing unnoticed."""

import random

import pytest

import layout_header
from syncprof.ipc import ring


def test_the_c_header_is_up_to_date():
    assert layout_header.PATH.read_text() == layout_header.text()


def small_ring(size, release=None):
    return ring.Ring(memoryview(bytearray(ring.CONTROL_BYTES + size)), release)


@pytest.mark.parametrize("seed", range(5))
def test_records_arrive_whole_and_in_order_or_are_counted(seed):
    chance = random.Random(seed)
    queue = small_ring(1000)
    sent = b""
    received = b""
    refused = 0
    for _ in range(500):
        record = chance.randbytes(chance.randrange(1, 300))
        if queue.put(record):
            sent += record
        else:
            refused += 1
        if chance.random() < 0.2:
            received += queue.take()
    assert received + queue.take() == sent
    assert queue.dropped == refused > 0


def test_memory_that_is_given_back_is_never_unread():
    def wipe(start, length):
        queue.view[start : start + length] = bytes(length)

    chance = random.Random(0)
    queue = small_ring(4 * ring.CONTROL_BYTES, wipe)
    for _ in range(200):
        record = chance.randbytes(chance.randrange(1, 2 * ring.CONTROL_BYTES))
        assert queue.put(record)
        assert queue.take() == record


def test_messages_wait_for_room_and_may_be_larger_than_the_ring():
    queue = small_ring(2 * ring.PIECE_BYTES)
    outbox = ring.Outbox(queue)
    inbox = ring.Inbox(queue)
    messages = [("source", number, "x" * number * 50_000) for number in range(8)]
    for message in messages:
        outbox.send(message)
    received = inbox.receive()
    while outbox.is_backed_up:
        outbox.flush()
        received += inbox.receive()
    assert received == messages
    assert not queue.dropped


def test_a_message_from_a_signal_handler_goes_out_at_once_and_in_order(monkeypatch):
    queue = small_ring(1000)
    outbox = ring.Outbox(queue)
    inbox = ring.Inbox(queue)
    received = []

    def handler():
        monkeypatch.undo()
        outbox.send(("inner",))
        received.extend(inbox.receive())

    monkeypatch.setattr(ring, "_memory_barrier", handler)
    outbox.send(("outer",))
    assert received == [("outer",), ("inner",)]
    outbox.send(("later",))
    assert inbox.receive() == [("later",)]


def test_a_damaged_message_costs_only_itself():
    queue = small_ring(1000)
    queue.put((3).to_bytes(8, "little") + b"\xff\xff\xff")
    ring.Outbox(queue).send(("next",))
    assert ring.Inbox(queue).receive() == [ring.DAMAGED, ("next",)]
