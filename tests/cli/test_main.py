import subprocess
import sys

import pytest
import yaml

import micl
from micl.cli.help import NESTED_KEYS
from micl.cli.main import COMMANDS, main


def test_help_and_version_import_neither_torch_nor_hydra():
    code = (
        "import sys; from micl.cli.main import main; main(['-h']); main(['train', '--help']); "
        "main(['--version']); assert not {'torch', 'hydra'} & set(sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert all(f"micl {name} " in output for name in COMMANDS)
    assert output.endswith(f"micl {micl.__version__}\n")


def test_help_lists_the_groups_with_the_options_of_the_user(tmp_path, capsys):
    (tmp_path / "experiment").mkdir()
    (tmp_path / "experiment/mine.yaml").touch()
    assert main(["demo", "--config-dir", str(tmp_path), "--help"]) == 0
    rows = dict(
        line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines() if " " in line.strip()
    )
    assert {"best", "fast", "paper"} <= set(rows["recipe"].split(", "))
    assert {"mine", "paper_cpu"} <= set(rows["experiment"].split(", "))
    assert {"curriculum.policy", "out", "from", "backbone.size"} <= rows.keys()


@pytest.mark.parametrize("command", COMMANDS)
def test_cfg_prints_every_key_that_help_lists_and_runs_nothing(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([command, "--help"]) == 0
    key_table = capsys.readouterr().out.partition("Main keys")[2].partition("\n\n")[0]
    keys = [line.split()[0] for line in key_table.splitlines()[1:]]
    assert {"out", *NESTED_KEYS.get(command, ())} <= set(keys)
    assert main([command, "--cfg", "job"]) == 0
    config = yaml.safe_load(capsys.readouterr().out)
    for key in keys:
        parent, _, name = key.replace("from", "from_", key == "from").rpartition(".")
        assert name in config.get(parent, config)
    assert not any(tmp_path.iterdir())


def test_cfg_resolves_interpolations_and_selects_a_package(capsys):
    assert main(["train", "backbone.size=224", "-c", "job", "--resolve", "-p", "detector.backbone"]) == 0
    assert yaml.safe_load(capsys.readouterr().out)["size"] == 224
    assert micl.train("--cfg=job", "--package=seed", seed=5) is None
    assert capsys.readouterr().out == "5\n"
    assert main(["train", "-m", "hydra/launcher=submitit_local", "--cfg=hydra", "-p", "hydra.launcher"]) == 0
    assert "LocalLauncher" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["trian"], "Unknown command 'trian'. Did you mean 'train'?"),
        (["train", "--epochs", "3"], "Unrecognized arguments: --epochs"),
        (["train", "--package", "data"], "require --cfg job"),
        (["train", "--cfg", "job", "--package", "dta"], "Did you mean 'data'?"),
        (["train", "--config-dir", "no/such"], "no/such is not a directory"),
        (["train", "--config-name", "absent"], "Cannot find primary config 'absent'"),
        (["train", "hydra/launcher=submitit_local"], "Add -m"),
        (["predict", "-m", "min_score=0,1"], "train, demo, boost"),
    ],
)
def test_invalid_arguments_give_one_line_and_status_2(argv, message, capsys):
    assert main(argv) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("micl: ") and message in line
