import asyncio
import errno
import os
import random
import subprocess
import sys
import threading
from hashlib import sha256
from pathlib import Path

import pytest

import kvstore.disk
import kvstore.tiers
from daybreak_core.errors import SetupError
from kvstore.disk import DiskTier
from kvstore.eviction import Entry, charged_bytes
from kvstore.fetch import KVSource
from kvstore.frame import FrameKind
from kvstore.tiers import Tiers
from testkit.mesh.in_process import eventually

SIZE = 4000
ROOM = charged_bytes(SIZE)


def chain(name, blocks, size=SIZE):
    return [
        Entry(FrameKind.BLOCK.of(sha256(f"{name} {n}".encode()).digest()), size, n, 0) for n in range(blocks)
    ]


def payload(header):
    return random.Random(header.key).randbytes(header.size)


async def read_all(headers):
    for header in headers:
        yield header, payload(header)


SOURCE = KVSource("test", read_all)


def readable(tiers, entries):
    """Return whether each entry can be read from the tiers, and check that none has a wrong payload."""
    found = [tiers.read(entry.header, True) for entry in entries]
    assert all(data in (None, payload(entry.header)) for entry, data in zip(entries, found, strict=True))
    return [data is not None for data in found]


def files(folder):
    return sorted(folder.glob("daybreak-kv-1/??/*"), key=lambda path: int(path.name.rpartition("-")[2]))


async def test_each_tier_keeps_its_budget_and_a_use_brings_blocks_back_to_memory(tmp_path):
    index = set()
    async with Tiers.open(4 * ROOM, tmp_path, 10 * ROOM) as tiers:
        tiers.listener = lambda name, present: (index.add if present else index.discard)(name)
        for name in "abc":
            assert await tiers.keep(chain(name, 4), SOURCE)
        assert readable(tiers, chain("a", 4)) == [True, True, False, False]
        assert all(readable(tiers, chain("b", 4) + chain("c", 4)))
        status = tiers.counters()
        assert (status.kv_hits_memory, status.kv_hits_disk, status.kv_entries) == (4, 6, 10)
        assert (status.kv_memory_bytes, status.kv_disk_bytes) == (4 * ROOM, 10 * ROOM)

        assert await tiers.keep(chain("b", 4), KVSource("nobody", None))
        assert all(readable(tiers, chain("b", 4))) and tiers.counters().kv_hits_memory == 8
        assert index == tiers.names()
    assert len(files(tmp_path)) == 10


async def test_a_restart_finds_the_blocks_and_a_smaller_budget_drops_the_oldest_tail(tmp_path):
    async with Tiers.open(0, tmp_path, None) as tiers:
        identity = tiers.disk.identity()
        for name in "aba":
            await tiers.keep(chain(name, 4), SOURCE)
    async with Tiers.open(0, tmp_path, 6 * ROOM) as tiers:
        assert readable(tiers, chain("a", 4) + chain("b", 4)) == [True] * 6 + [False] * 2
        assert tiers.disk.identity() == identity
    assert len(files(tmp_path)) == 6
    assert (tmp_path / "daybreak-kv-1").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("restart", [False, True])
async def test_a_damaged_file_is_a_miss_and_is_written_again(tmp_path, caplog, restart):
    entries = chain("a", 6)

    def damage():
        flipped, cut, emptied, deleted, swapped, sound = files(tmp_path)
        flipped.write_bytes(flipped.read_bytes()[:-1] + bytes([flipped.read_bytes()[-1] ^ 1]))
        os.truncate(cut, 2000)
        os.truncate(emptied, 0)
        deleted.unlink()
        swapped.write_bytes(sound.read_bytes())

    async def check(tiers):
        assert readable(tiers, entries) == [False] * 5 + [True]
        await asyncio.sleep(0)
        assert tiers.names() == {entries[5].name} and "damaged or gone" in caplog.text
        assert await tiers.keep(entries, SOURCE) and all(readable(tiers, entries))

    async with Tiers.open(0, tmp_path, None) as tiers:
        await tiers.keep(entries, SOURCE)
        damage()
        if not restart:
            await check(tiers)
            return
    async with Tiers.open(0, tmp_path, None) as tiers:
        await check(tiers)


async def test_on_a_full_disk_new_blocks_take_the_place_of_old_ones(tmp_path, monkeypatch, caplog):
    def replace(source, target, replace=os.replace):
        if len(list(tmp_path.glob("*/??/*"))) > 10:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace)
    async with Tiers.open(0, tmp_path, 100 * ROOM) as tiers:
        for name in "abcde":
            await tiers.keep(chain(name, 4), SOURCE)
        assert all(readable(tiers, chain("e", 4))) and not any(readable(tiers, chain("a", 4)))
    assert caplog.text.count("No space left") == 1
    assert len(files(tmp_path)) == 9


async def test_a_restart_on_a_full_disk_keeps_every_file_and_grows_once_there_is_room(
    tmp_path, monkeypatch, caplog
):
    async with Tiers.open(0, tmp_path, None) as tiers:
        await tiers.keep(chain("a", 10), SOURCE)
    monkeypatch.setattr(DiskTier, "free_bytes", lambda _: 0)
    monkeypatch.setattr(kvstore.tiers, "FREE_SPACE_POLL_SECONDS", 0.01, raising=False)
    async with Tiers.open(0, tmp_path, None) as tiers:
        assert all(readable(tiers, chain("a", 10))) and "--kv-disk-bytes" not in caplog.text
        monkeypatch.setattr(DiskTier, "free_bytes", lambda _: 100 * ROOM)

        async def has_grown():
            return tiers._disk_policy.budget == (10 + 100) // 2 * ROOM

        await eventually(has_grown)
        await tiers.keep(chain("b", 10), SOURCE)
    assert len(files(tmp_path)) == 20


async def test_only_its_owner_can_read_the_disk_tier(tmp_path):
    umask = os.umask(0)
    try:
        async with Tiers.open(0, tmp_path / "new/kv", None) as tiers:
            await tiers.keep(chain("a", 2), SOURCE)
            tiers.disk.identity()
            modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert modes == {(True, 0o700), (False, 0o600)}


@pytest.mark.parametrize("call", ["read", "write"])
async def test_a_disk_that_hangs_is_left_alone_until_it_answers(tmp_path, monkeypatch, caplog, call):
    answers, original, calls = threading.Event(), getattr(DiskTier, call), []

    def hang(*arguments):
        calls.append(call)
        assert answers.wait(30)
        return original(*arguments)

    async with Tiers.open(2 * ROOM, tmp_path, None) as tiers:
        await tiers.keep(chain("a", 4), SOURCE)
        with monkeypatch.context() as patch:
            patch.setattr(DiskTier, call, hang)
            patch.setattr(kvstore.tiers, "DISK_TIMEOUT_SECONDS", 0.2)
            if call == "write":
                assert await tiers.keep(chain("b", 2), SOURCE)
            assert not any(readable(tiers, chain("a", 4)[2:]))
        assert await tiers.keep(chain("c", 2), SOURCE) and all(readable(tiers, chain("c", 2)))
        assert len(calls) == caplog.text.count("does not answer") == 1
        answers.set()
        await eventually(lambda: asyncio.to_thread(lambda: all(readable(tiers, chain("a", 4)))))


async def test_a_second_fetch_finishes_what_the_first_could_not(tmp_path):
    asked = []

    async def half(headers):
        yield headers[0], payload(headers[0])

    def rest(headers):
        asked.extend(headers)
        return read_all(headers)

    async with Tiers.open(1 << 20, tmp_path, None) as tiers:
        keeps = [tiers.keep(chain("a", 3), KVSource("test", read)) for read in (half, rest)]
        assert await asyncio.gather(*keeps) == [False, True]
        assert all(readable(tiers, chain("a", 3))) and len(asked) == 2


def test_a_folder_has_one_owner_and_other_versions_are_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(kvstore.disk, "LOCK_SECONDS", 0)
    (tmp_path / "daybreak-kv-0" / "00").mkdir(parents=True)
    (tmp_path / "notes").mkdir()
    owner = DiskTier(tmp_path)
    with pytest.raises(SetupError, match="Give each its own --kv-dir"):
        DiskTier(tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"daybreak-kv-1", "daybreak-kv.lock", "notes"}
    owner.close()
    DiskTier(tmp_path).close()
    with pytest.raises(SetupError, match="Choose another --kv-dir"):
        (tmp_path / "file").touch()
        DiskTier(tmp_path / "file" / "kv")


WRITER = """
import asyncio, itertools, pathlib, sys
from tests.kvstore.test_tiers import SOURCE, Tiers, chain

async def main():
    async with Tiers.open(0, pathlib.Path(sys.argv[1]), None) as tiers:
        for number in itertools.count():
            await tiers.keep(chain(number, 4, 1 << 20), SOURCE)
            print(flush=True)

asyncio.run(main())
"""


def kill_a_writer(folder):
    command = [sys.executable, "-c", WRITER, folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as writer:
        assert writer.stdout.readline() and writer.stdout.readline()
        writer.kill()


async def test_a_kill_leaves_no_lock_and_no_torn_block(tmp_path):
    kill_a_writer(tmp_path)
    whole = next(tmp_path.glob("*/??/*-0"))
    whole.with_name(whole.name + ".part").write_bytes(b"DBKV")  # In case the kill came between two writes.
    async with Tiers.open(0, tmp_path, None) as tiers:
        assert len(tiers.names()) == len(files(tmp_path)) >= 8
        assert all(readable(tiers, [tiers.entry(name) for name in tiers.names()]))
