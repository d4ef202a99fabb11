"""Tests the connection between a worker and a rank."""

import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from daybreak_engine.executor import rank_socket as link
from daybreak_engine.executor.rank_socket import RankSocket, RankSocketError


def connected(worker_token="token", rank_token="token"):
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as threads:
        rank_side = socket.create_connection(listener.getsockname())
        rank = threads.submit(RankSocket, rank_side, rank_token, is_worker=False)
        return RankSocket(listener.accept()[0], worker_token, is_worker=True), rank.result(), rank_side


def test_a_message_carries_arrays_of_any_shape():
    worker, rank, _ = connected()
    arrays = [np.arange(3, dtype=np.uint8), np.eye(3, dtype=np.float32)[:, :2], np.zeros((4, 0))]
    worker.send({"text": "two\nlines", "arrays": arrays})
    message = rank.receive(5)
    assert message["text"] == "two\nlines"
    for received, sent in zip(message["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(received, sent, strict=True)


def test_another_token_is_refused():
    with pytest.raises(RankSocketError):
        connected(rank_token="other")


def test_silence_in_the_middle_of_a_message_is_noticed(monkeypatch):
    monkeypatch.setattr(link, "SILENCE_SECONDS", 1)
    worker, _, rank_side = connected()
    rank_side.sendall(struct.pack("!i", 100) + b"half")
    with pytest.raises(BlockingIOError):
        worker.receive(5)
