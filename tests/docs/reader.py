"""Someone who types what the manual says, on small pictures and the tiny backbone."""

import importlib.util
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import click
import pytest
import tomli_w
import yaml

from tests.docs.pages import read
from tests.helpers import ROOT, set_flags

ONLY_PARSED = {
    r"^(dashboard|deploy serve|site serve)\b": "runs until it is stopped",
    r"^deploy status\b|--superlink": "needs a running server",
    r" /\w": "names a folder outside the test's own",
    r"zero_shot\.weights=": "downloads weights",
    r"\bDIR\b| downloads/| exports/": "needs data that is not in the repository",
}
"""The `fedsim` commands that a test cannot run, and why. All others are run."""

OTHER_PROGRAMS = {
    "pip": ["-m", "pip"],
    "hf": ["-m", "huggingface_hub.cli.hf"],
    "flwr": ["-c", "from flwr.cli.app import app; app()"],
}
COMPOSE_FLAGS = {"up": {"--build"}, "down": {"--volumes"}}


class Reader:
    def __init__(self, command, tiny):
        self._command, self._tiny = command, tiny
        self.output = ""
        """Of every command so far."""

    def follow(self, block):
        if block.file:
            self.save(block.file, block.text)
        elif block.language == "sh":
            for words in block.commands:
                self.type(words)
        elif block.language == "python":
            exec(block.text, {})
        elif block.language == "toml":
            tomllib.loads(block.text)
        elif block.language == "ini":
            self.parse(re.search(r"ExecStart=\S+/fedsim (.+)", block.text)[1].split())
        elif block.language == "console":
            self._recognise(block.text)
        else:
            assert block.language == "text", "Give the block a language that is checked."
            assert not re.search(r"^\s*(\$ )?fedsim [a-z]", block.text, re.M), "Mark it as sh."

    def save(self, file, text):
        if file.endswith("federation.toml"):
            text += "\n" + tomli_w.dumps({"settings": self._tiny})
        Path(file).write_text(text, encoding="utf-8")

    def type(self, words):
        """Run a command, or check all that can be checked without running it."""
        while re.match(r"[A-Z_]+=", words[0]):
            words = words[1:]
        match words:
            case ["fedsim", *arguments]:
                self._fedsim(arguments)
            case ["docker", "compose", *arguments]:
                self._compose(arguments)
            case ["make", *arguments]:
                targets = {word for word in arguments if "=" not in word}
                assert targets <= set(re.findall(r"^([\w-]+):", read("Makefile"), re.M))
            case ["python", "-m", module, *arguments]:
                assert importlib.util.find_spec(module), module
                assert not _flags(arguments)
            case ["python", script, *arguments]:
                further = _flags(arguments) - set(re.findall(r'"(--[\w-]+)"', read(script)))
                if further and "parse_known_args" in read(script):  # They go to each run.
                    self.parse(["run", *arguments[min(map(arguments.index, further)) :]])
                else:
                    assert not further
            case [program, *arguments] if program in OTHER_PROGRAMS:
                # Each refuses an unknown option before it acts on --help.
                asked = [sys.executable, *OTHER_PROGRAMS[program], *arguments, "--help"]
                result = subprocess.run(asked, capture_output=True, text=True, check=False)
                assert result.returncode == 0, result.stderr
            case [".", ".venv/bin/activate"]:
                pass
            case _:
                raise AssertionError(f"Nothing checks the command: {shlex.join(words)}")

    def parse(self, arguments):
        """Put the arguments through the real command line, but do not call the command."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(click.Command, "invoke", lambda *_: None)
            result = self._command(*arguments)
        assert result.code == 0, result.err
        settings = re.findall(r"--(?:set|vary) ([\w.]+)=", " ".join(arguments))
        assert all(f"| `{key}` |" in read("docs/settings.md") for key in settings), settings
        return result.out

    def _fedsim(self, arguments):
        file = None
        if ">" in arguments:
            *arguments, _, file = arguments
        if any(re.search(pattern, " ".join(arguments)) for pattern in ONLY_PARSED):
            self.parse(arguments)
            return
        if "RUN" in arguments:
            run = json.loads(self._command("runs", "--json").out)[0]["run"]
            arguments = [run if word == "RUN" else word for word in arguments]
        if arguments[0] == "run" and not {"--data", "--resume"} & set(arguments):
            arguments += set_flags(self._tiny)  # A demo has no federation.toml of ours.
        result = self._command(*arguments)
        assert result.code == 0, f"fedsim {shlex.join(arguments)}\n{result.err}"
        self.output += result.out
        if file:
            Path(file).write_text(result.out, encoding="utf-8")

    def _compose(self, arguments):
        while arguments[0] == "-f":
            assert Path(arguments[1]).is_file() or (ROOT / arguments[1]).is_file(), arguments[1]
            arguments = arguments[2:]
        match arguments:
            case ["exec", service, "fedsim", *inside]:
                assert service in yaml.safe_load(read("compose.yaml"))["services"]
                self.parse(inside)
            case [action, *flags]:
                assert set(flags) <= COMPOSE_FLAGS[action]

    def _recognise(self, sample):
        """A sample's figures come from other data, but its words must have been printed."""
        printed = set(re.findall(r"[A-Za-z]+", self.output))
        assert not set(re.findall(r"[A-Za-z]+", sample)) - printed


def _flags(arguments):
    return {word for word in arguments if word.startswith("-")}
