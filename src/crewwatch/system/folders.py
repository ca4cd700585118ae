"""Where the state folder is. It is no setting, so `status` need not import the settings and every rule with them."""

import os
from pathlib import Path

SYSTEM_STATE = Path("/var/lib/crewwatch")
# Ordinary users ask the system daemon here. systemd removes it when the daemon stops.
USERS_SOCKET = Path("/run/crewwatch/users.sock")
# Subscribers keep their stores in this folder of the state folder.
SUBSCRIBERS = "subscribers"
# What a state folder may hold although no daemon has ever used it.
_WITHOUT_A_DAEMON = {SUBSCRIBERS, "usage.db"}


def home_folder() -> Path:
    """A service's user may have none."""
    home = Path(os.path.expanduser("~"))
    return home if home.is_absolute() else Path("/nonexistent")


def state_dir(given: str | None = None, *, reading: bool = False) -> Path:
    """Where the store lives. A reader with no state of its own gets the system daemon's, if it may read that."""
    if named := _named(given):
        return Path(os.path.expanduser(named)).absolute()
    own = Path(os.environ.get("XDG_STATE_HOME") or home_folder() / ".local/state", "crewwatch")
    if reading and _can_enter(SYSTEM_STATE) and not _has_had_a_daemon(own):
        return SYSTEM_STATE
    return own


def serves_all_users() -> bool:
    """Whether this is the system unit's daemon."""
    return bool(os.environ.get("CREWWATCH_ALL_USERS"))


def users_socket(given: str | None) -> Path | None:
    """The system daemon's socket, unless there is none or a state folder is named."""
    return USERS_SOCKET if not _named(given) and os.path.exists(USERS_SOCKET) else None


def _named(given: str | None) -> str:
    return given or os.environ.get("CREWWATCH_STATE_DIR") or os.environ.get("STATE_DIRECTORY", "").partition(":")[0]


def system_state_is_closed() -> bool:
    """Whether the system unit has run here, and left a state folder that this user may not read."""
    return os.path.lexists(SYSTEM_STATE) and not _can_enter(SYSTEM_STATE)


def _can_enter(folder: Path) -> bool:
    return os.access(folder, os.R_OK | os.X_OK)


def _has_had_a_daemon(folder: Path) -> bool:
    return _can_enter(folder) and not set(os.listdir(folder)) <= _WITHOUT_A_DAEMON
