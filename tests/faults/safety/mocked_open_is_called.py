"""Under `syncprof run`, a mock of open() sees only the program's own calls."""
import time
from unittest import mock


def load_config(path):
    time.sleep(0.6)  # syncprof looks at its collector every 0.5 s
    with open(path) as file:
        return file.read()


with mock.patch("builtins.open", mock.mock_open(read_data="lr: 1")) as opened:
    load_config("config.yaml")
opened.assert_called_once_with("config.yaml")
print("ok")
