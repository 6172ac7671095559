"""The map that spreads over processes gives what the plain one gives."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import lightning_lm
from lightning_lm.data import processes
from lightning_lm.data.conversations import chunks
from lightning_lm.data.processes import map_in_processes
from lightning_lm.errors import UserError
from tests.data.conversations.chats import answer, call, chat_of, examples, save, template, user


def spread_at_once(monkeypatch):
    monkeypatch.setattr(processes, "SECONDS_ALONE", 0)
    monkeypatch.setattr(processes, "worker_count", lambda: 2)
    monkeypatch.setattr(processes, "_has_started", lambda ready: ready.result() == 0)


def test_results_and_errors_come_in_order_and_few_items_are_read_ahead(monkeypatch):
    spread_at_once(monkeypatch)
    read = []

    def numbers():
        for number in range(40):
            read.append(number)
            yield number
        raise UserError("The reader fails after the function has.")

    def function(number):
        if number >= 38:
            raise UserError(f"Row {number} is bad.")
        return number, os.getpid()

    found = []
    with pytest.raises(UserError, match="Row 38 is bad"):
        for result in map_in_processes(function, numbers()):
            assert len(read) - len(found) <= 5
            found.append(result)
    assert [number for number, _ in found] == list(range(38))
    workers = {process for _, process in found[2:]}
    assert os.getpid() not in workers
    for worker in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(worker, 0)


def test_short_work_and_a_function_that_cannot_be_sent_stay_in_this_process(monkeypatch):
    monkeypatch.setattr(processes, "_map_with_workers", None)
    assert list(map_in_processes(abs, range(-999, 0))) == list(range(999, 0, -1))
    spread_at_once(monkeypatch)
    lock = threading.Lock()
    assert list(map_in_processes(lambda _: lock.locked(), range(5))) == [False] * 5


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_a_script_with_no_main_guard_runs_once_and_its_affinity_counts():
    Path("script.py").write_text(
        "import os\n"
        "from lightning_lm.data import processes\n"
        "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "print(processes.worker_count())\n"
        "processes.SECONDS_ALONE, processes.worker_count = 0, lambda: 2\n"
        "processes._has_started = lambda ready: ready.result() == 0\n"
        "print(list(processes.map_in_processes(lambda _: os.getpid(), range(9))).count(os.getpid()))\n"
    )
    environment = {**os.environ, "PYTHONPATH": str(Path(lightning_lm.__file__).parents[1])}
    result = subprocess.run([sys.executable, "script.py"], env=environment, capture_output=True, text=True, check=True)
    assert (result.stdout.split(), result.stderr) == (["1", "2"], "")


def test_conversations_give_the_same_files_from_several_processes(monkeypatch):
    rows = [{"messages": [user(f"{n}?" * (n % 7 + 1)), answer(f"{n}"), user("And?"), answer("é")]} for n in range(200)]
    # Causes of the reader and of the template in turn, a remark, and a column that is not read.
    rows[31] = rows[150] = {"messages": [user("Rain?"), answer("", call())]}
    rows[33] = rows[90] = {"messages": [user("Well?"), answer("")]}
    rows[70] = {"messages": [user("Hello"), answer("Hi"), user("Bye")], "origin": "web"}
    chat, file = chat_of(template(calls="")), save(rows)

    def stored(cache):
        monkeypatch.setenv("LIGHTNING_LM_CACHE", cache)
        found = examples(chat, file)
        return found.notes, {path.name: path.read_bytes() for path in found.store.folder.iterdir()}

    notes, files = stored("alone")
    assert [note.partition(": ")[0] for note in notes[:2]] == [
        f"Left out 2 of 200 rows, the first at {file}, line {line}" for line in (32, 34)
    ]
    spread_at_once(monkeypatch)
    spread = processes._map_with_workers  # One worker is enough here, and each imports transformers.
    monkeypatch.setattr(processes, "_map_with_workers", lambda *arguments: spread(*arguments[:-1], workers=1))
    monkeypatch.setattr(chunks, "ROWS_PER_CHUNK", 8)
    assert stored("spread") == (notes, files)


def test_a_bad_row_is_named_before_a_later_line_that_cannot_be_read():
    file = save([{"messages": [user("a"), answer("b")]}, {"messages": [{"role": "cat", "content": "c"}]}])
    Path(file).write_text(Path(file).read_text() + "{broken\n")
    with pytest.raises(UserError, match="line 2: the role 'cat' is unknown"):
        examples(chat_of(template()), file)
