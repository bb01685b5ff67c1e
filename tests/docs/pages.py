"""Follows a page of the manual from top to bottom, as a reader would."""

import difflib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from importlib.util import find_spec
from io import StringIO
from pathlib import Path
from types import ModuleType

import pytest

from backtrail.cli.app import main

BLOCK = re.compile(r'^```(\w+)(?: title="([^"]*)")?\n(.*?)^```', re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"[-−+]?\d+(?:,\d{3})*(?:\.\d+)?")
# Ids, versions and timings differ from run to run.
ARBITRARY = re.compile(r"\b[0-9a-f]{12,}(-[0-9a-f]+)?\b|\bin [\d.]+ s\b")


def run_python(code, script=None):
    # A dataclass looks up the module that defines it.
    sys.modules["page"] = script = script or ModuleType("page")
    if "import torch" not in code or find_spec("torch"):
        exec(code, vars(script))


class Reader(ExitStack):
    """Holds a page's Python variables and its server."""

    def __init__(self, outputs):
        super().__init__()
        self.outputs = outputs
        self.script, self.port = ModuleType("page"), 8000

    def run(self, language, code):
        """Returns what the block printed."""
        if language == "sh" and code in self.outputs:
            return self.outputs[code]
        printed = StringIO()
        try:
            with redirect_stdout(printed), redirect_stderr(printed):
                if language == "python":
                    run_python(self._at_our_port(code), self.script)
                else:
                    for line in code.replace("\\\n", " ").splitlines():
                        self._run_command(self._at_our_port(line))
        except Exception as error:
            error.add_note(f"{code}\n{printed.getvalue()}")
            raise
        self.outputs[code] = printed.getvalue()
        return printed.getvalue()

    def _at_our_port(self, code):
        return code.replace("localhost:8000", f"127.0.0.1:{self.port}")

    def _run_command(self, line):
        program, *arguments = shlex.split(line, comments=True)
        if program != "backtrail":
            if not shutil.which(program):
                pytest.skip(f"{program} is not installed")
            print(
                subprocess.run(line, shell=True, check=True, capture_output=True, text=True).stdout
            )
        elif arguments[0] == "serve":
            self._serve(arguments)
        else:
            try:
                main(arguments)
            except SystemExit as stop:
                assert not stop.code, line

    def _serve(self, arguments):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [sys.executable, "-m", "backtrail", *arguments, f"--port={self.port}", "--seed=0"]
        server = self.enter_context(subprocess.Popen(command))
        self.callback(server.terminate)
        while True:
            assert server.poll() is None, "The server has stopped."
            with socket.socket() as client:
                if client.connect_ex(("127.0.0.1", self.port)) == 0:
                    return
            time.sleep(0.05)


def words(line):
    return NUMBER.sub("#", ARBITRARY.sub("", line)).split()


def numbers(line):
    found = NUMBER.findall(ARBITRARY.sub("", line))
    return [float(number.replace("−", "-").replace(",", "")) for number in found]


def is_like(quoted, printed):
    """The same words, and numbers within a twentieth of the line's largest, as machines round apart."""
    room = 0.05 * max(map(abs, numbers(quoted)), default=0)
    return words(quoted) == words(printed) and numbers(printed) == pytest.approx(
        numbers(quoted), abs=room
    )


def refreshed(quoted, printed):
    """Each quoted line as it is printed now. An empty quote takes the whole output."""

    def nearest(line):
        alike = [each for each in printed if words(each) == words(line)]
        return difflib.get_close_matches(line, alike or printed, 1, cutoff=0)[0]

    lines = [line if line in ("", "...") else nearest(line) for line in quoted] or printed
    return "".join(f"{line}\n" for line in lines)


def follow(page, outputs=()):
    """Runs the page's blocks in the working folder, and checks the output that it quotes.

    Returns each block's output. `outputs` has those of commands that already ran on these files.
    """
    text = page.read_text(encoding="utf-8")
    is_refreshing, edits, printed, ended = os.environ.get("REFRESH_DOCS"), [], [], 0
    with Reader(dict(outputs)) as reader:
        for block in BLOCK.finditer(text):
            language, title, body = block.groups()
            if title:
                Path(title).write_text(body, encoding="utf-8")
            elif language in ("python", "sh"):
                printed = [
                    line.rstrip() for line in reader.run(language, body).rstrip().splitlines()
                ]
                ended = block.end()
            elif language == "text" and ended and not text[ended : block.start()].strip():
                quoted = body.splitlines()
                if is_refreshing:
                    edits.append((block.span(3), refreshed(quoted, printed)))
                    continue
                for line in set(quoted) - {"", "..."}:
                    assert any(is_like(line, each) for each in printed), "\n".join(
                        [f"{page.name} quotes: {line}", "Now printed:", *printed]
                    )
    for (start, end), body in reversed(edits):
        text = text[:start] + body + text[end:]
    if edits:
        page.write_text(text, encoding="utf-8")
    return reader.outputs
