"""The collector around one command of a round: `python -m layerscope_server.paired.recorder STORE IDS AUTO COMMAND...`

It writes the recordings' ids to the file IDS, and ends with the command's status.
"""

import sys
from pathlib import Path

from layerscope.auto import auto_environment
from layerscope_server.collector.running import record
from layerscope_server.collector.settings import Admission, Settings
from layerscope_server.errors import InputError
from layerscope_server.store.folder import Store

if __name__ == "__main__":
    store, ids, auto, *command = sys.argv[1:]
    settings = Settings(Store(Path(store)), Admission(counter_period_us=0))
    try:
        outcome = record(command, (), settings, armnn=True, environment=auto_environment(command[0]) if auto else {})
    except InputError as error:
        sys.exit(str(error))
    Path(ids).write_text(" ".join(each.id for each in outcome.recordings))
    sys.exit(outcome.status)
