"""What the user has told W&B, by its variables and by `wandb offline`, `wandb disabled` and `wandb login --host`."""

import os
from pathlib import Path

# Where a run goes, and what goes with it. They mean the same on another machine.
PORTABLE = ("mode", "base_url", "entity", "disable_code", "disable_git", "save_code", "ignore_globs", "error_reporting")
MOST_PRIVATE_FIRST = ("disabled", "offline", "online")


def user_settings() -> dict[str, str]:
    """By W&B's names. As in W&B, a variable wins over a folder's file, and that over the global one."""
    import wandb

    system = str(Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb", "settings"))
    # `wandb offline` writes to WANDB_DIR, where `wandb.init` does not look. And that drops a file with one stale key.
    folders = [os.getcwd(), *filter(None, [os.environ.get("WANDB_DIR")])]
    files = [wandb.Settings(root_dir=each, settings_system=system).read_system_settings().all() for each in folders]
    settings = {name: file[name] for file in files for name in PORTABLE if file.get(name)}
    if "mode" in settings:
        settings["mode"] = most_private(*(file.get("mode") for file in files))
    settings |= {name: value for name in PORTABLE if (value := os.environ.get(f"WANDB_{name.upper()}"))}
    if os.environ.get("WANDB_DISABLED", "").lower() not in ("", "0", "false", "no", "off"):
        settings["mode"] = "disabled"
    return settings


def most_private(*modes: str | None) -> str:
    """Only a mode that is known to upload does so: `dryrun` and a misspelt one are offline."""
    meanings = {"disabled": "disabled", "online": "online", "run": "online", "shared": "online"}
    meant = [meanings.get(mode.strip().lower(), "offline") for mode in modes if mode]
    return min(meant, key=MOST_PRIVATE_FIRST.index, default="online")
