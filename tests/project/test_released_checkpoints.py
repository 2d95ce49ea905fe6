"""Checkpoints of every released format resume to the rates and weights that their own release reached."""

import json

import pytest

import released_runs
from harness import DATA, close, messages

FORMATS = [DATA / "format_1"]


def recorded(folder, name):
    outcome = json.loads((folder / "outcomes.json").read_text())[name]
    # float32 weights differ in their last digits between processors.
    return {key: pytest.approx(each, abs=1e-5) if key == "weights" else close(each) for key, each in outcome.items()}


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", released_runs.RUNS)
def test_a_run_resumes_as_it_did_and_reports_no_change(name, folder, caplog):
    assert released_runs.resume(name, folder) == recorded(folder, name)
    assert not messages(caplog)


@pytest.mark.parametrize("folder", FORMATS, ids=lambda folder: folder.name)
def test_the_command_resumes_as_it_did(folder):
    assert released_runs.resume_command(folder) == recorded(folder, "command")
