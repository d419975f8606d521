"""Asking the agent for its report."""

import pytest

from cni_agent._base.errors import AgentError
from cni_agent._plugin.client import AgentAway, ask_report
from tests.lab import needs
from tests.plugin.rig import NOBODY, connect, listen, raising


def test_the_report_arrives_whole(agent, run_dir):
    report = {"ready": False, "problems": ["é\n" * 200_000], "pods": 3, "age": 1.5}
    agent.report = lambda: report
    assert ask_report(run_dir) == report
    assert agent.calls == []


def test_nobody_listening_is_told_apart(run_dir):
    listen(run_dir).close()
    for directory in (run_dir, run_dir / "gone", run_dir / ("d" * 200)):
        with pytest.raises(AgentAway, match=f"no agent listens on {directory}/agent.sock"):
            ask_report(directory)


def test_a_hung_agent_is_not_away(run_dir):
    with listen(run_dir, backlog=1), connect(run_dir):
        for _ in ("in the backlog", "waiting for room in it"):
            with pytest.raises(AgentError, match=r"did not reply within 0\.05 s") as raised:
                ask_report(run_dir, timeout=0.05)
            assert not isinstance(raised.value, AgentAway)


def test_a_report_that_crashes_gives_its_cause(agent, run_dir):
    agent.report = raising(KeyError("chain"))
    with pytest.raises(AgentError, match=r"gave no report: .*KeyError: 'chain'"):
        ask_report(run_dir)


def test_a_listener_of_another_user_is_not_believed(run_dir):
    needs.root()
    with listen(run_dir, uid=NOBODY), pytest.raises(AgentError, match=f"UID {NOBODY}"):
        ask_report(run_dir)
