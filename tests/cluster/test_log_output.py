"""A server's output, when nothing takes it."""

import os

from ktray.cluster import log_output
from ktray.cluster.log_output import lossy_text


def test_a_full_disk_and_a_closed_pipe_raise_nothing():
    reader, writer = os.pipe()
    os.close(reader)
    with open("/dev/full", "wb") as disk, open(writer, "wb") as pipe:
        for file in (disk, pipe):
            assert lossy_text(file.fileno(), "ascii").write("café\n") == 5


def test_a_reader_that_stops_loses_lines_and_gets_the_later_ones(monkeypatch):
    monkeypatch.setattr(log_output, "_PATIENCE_SECONDS", 0.01)
    reader, writer = os.pipe()
    with open(reader, "rb", buffering=0) as pipe, open(writer, "wb"):
        text, lines = lossy_text(writer, "utf-8"), [f"{number:999}\n" for number in range(3000)]
        text.writelines(lines)
        kept = pipe.read(1 << 22).decode().splitlines(keepends=True)
        assert 0 < len(kept) < len(lines)
        assert kept == lines[: len(kept)]
        text.write("again\n")
        assert pipe.read(100) == b"again\n"
