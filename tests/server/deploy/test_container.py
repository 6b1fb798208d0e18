from server.deploy import container
from server.deploy.setup.plan import Plan
from server.store.workspace import Workspace, new_run_id


def test_compose_prepares_once_and_runs_once_for_each_plan(tmp_path, tiny, monkeypatch):
    monkeypatch.setattr(container, "_SERVER", tmp_path / "server")
    monkeypatch.setattr(container, "_SITES", tmp_path / "sites")
    resumed = []
    monkeypatch.setattr(container.training, "run", lambda superlink, resume: resumed.append(resume))

    def up(seed):
        plan = Plan.of_names("pair", ["north", "south"], tiny | {"seed": seed})
        (tmp_path / "plan.json").write_text(plan.model_dump_json(), encoding="utf-8")
        container.prepare("plan.json")
        container.run()
        return (tmp_path / "sites/2/kit/site.key").read_bytes()

    key, workspace, run = up(0), Workspace(), new_run_id()
    with workspace.claim(run):
        workspace.create(run, {})
    assert up(0) == key
    up(1)
    assert resumed == [False, True, False]
