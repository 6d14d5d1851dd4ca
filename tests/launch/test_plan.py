import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from raymoe.plan import predict
from raymoe.plan.config import PlanConfig
from raymoe_launch.cli import main
from raymoe_launch.compose import compose
from raymoe_launch.plan import KEYS

DOCS = (Path(__file__).parents[2] / "docs" / "plan.md").read_text()


@pytest.fixture
def launch(capsys, tmp_path, monkeypatch):
    def run(command, code=0):
        assert main(shlex.split(command)) == code
        return "".join(capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)


def suggested(output):
    (command,) = re.findall(r"^  launch train (.*)$", output, re.MULTILINE)
    return command


@pytest.mark.parametrize(
    ("overrides", "workers", "batch"),
    [
        ("model=7b cluster.workers=8", 8, 1024),
        ("model=7b cluster.workers=1024", 1024, 1024),
        ("model=7b cluster.workers=24 parallel.expert=5", 24, 1024),
        ("model=7b cluster.workers=8 model.memory=recompute model.keep_delivered=true", 8, 1024),
        ("model=7b", 2, 1024),
        ("model=7b cluster.workers=16 model.seq_len=262144 train.global_batch=4", 16, 4),
        ("cluster.workers=1024 'run.dir=my runs/a'", 1024, 1024),
    ],
)
def test_the_suggested_command_is_valid_and_fits(launch, overrides, workers, batch):
    config = compose(shlex.split(suggested(launch(f"plan {overrides} plan.gpu=h100"))))
    assert (config.cluster.workers, config.train.global_batch) == (workers, batch)
    assert predict(config, PlanConfig()).fits


def test_a_suggestion_is_not_improved_by_planning_it_again(launch):
    again = launch(f"plan {suggested(launch('plan model=7b cluster.workers=64'))}")
    assert "No other layout" in again


def test_a_layout_that_does_not_divide_gets_the_reason_and_a_warning_about_the_batch(launch):
    output = " ".join(launch("plan cluster.workers=1024").split())
    assert "would not start: train.global_batch=16 does not divide by cluster.workers=1024" in output
    assert "does change the training" in output
    assert "does change" not in launch("plan model=7b cluster.workers=1024")


def test_a_config_file_is_planned_and_stays_in_the_suggestion(launch):
    Path("mine.yaml").write_text("cluster: {workers: 3}\nmodel: {layers: 2}\n")
    config = launch(f"train --cfg {suggested(launch('plan --config-name mine'))}")
    assert "workers: 3" in config and "layers: 2" in config and "global_batch: 18" in config


def test_a_model_that_no_cluster_holds_gets_no_command(launch):
    output = launch("plan model=7b plan.memory_gib=1")
    assert "found no fit" in output and "launch train" not in output


def test_a_cpu_run_gets_memory_and_traffic_but_no_time(launch):
    output = launch("plan cluster.device=cpu cluster.workers=2")
    assert "in fp32" in output and "all-reduce" in output and "Tokens/s" not in output


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("plan.gpu=H10", "Unknown plan.gpu=H10. Did you mean H100"),
        ("plan.gpu=4090", "Unknown plan.gpu=4090. The names .* set plan.tflops"),
        ("plan.link=infiniband400", "infiniband400. The names are .*IB400"),
        ("plan.gpus=H100", "Did you mean plan.gpu\\?"),
        ("gpu=H100", "Did you mean plan.gpu\\?"),
        ("plan.gpu", "Write KEY=VALUE"),
        ("plan.efficiency=40", "at most 1"),
        ("plan.tflops=fast", "plan.tflops='fast' must be of type float"),
        ("+model.custom._target_=json.loads", "model.custom cannot be planned"),
        ("+optim.custom._target_=torch.optim.SGD", "optim.custom cannot be planned"),
        ("cluster.workers=0", "cluster.workers=0 must be at least 1"),
        ("parallel.expert=0", "parallel.expert=0 must be at least 1"),
        ("cluster.workers=3 model.moe.top_k=9", "top_k=9 is above"),
    ],
)
def test_a_mistake_gets_one_message(launch, overrides, message):
    output = launch(f"plan {overrides}", code=2)
    assert re.fullmatch(f"Error: .*{message}.*\n", output)


def test_the_help_and_the_docs_list_every_key(launch, capsys):
    with pytest.raises(SystemExit):
        launch("plan --help")
    text = capsys.readouterr().out
    assert [key for key in KEYS if f"{key}=" not in text or f"`{key}`" not in DOCS] == []


def test_the_docs_example_is_what_the_command_prints(launch):
    command, output = re.findall(r"```console\n\$ launch (.*?)\n(.*?)```", DOCS, re.DOTALL)[0]
    assert launch(command) == output


def test_the_command_does_not_load_torch_or_ray():
    script = (
        "import sys, raymoe_launch.cli as cli; assert not cli.main(['plan']) and not {'torch', 'ray'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
