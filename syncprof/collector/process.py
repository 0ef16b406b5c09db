"""The collector's own process."""

from __future__ import annotations

import _socket
import mmap
import os
import stat

from syncprof.collector.attending import attend, stand_back, start_heartbeat, view_of
from syncprof.stream import layout


def main(descriptor: int, entrance: int, program: int) -> None:
    stand_back()
    shared = view_of(mmap.mmap(descriptor, layout.SIZE))
    start_heartbeat(shared.header)
    # Only now: these take a while, and the program watches the beat.
    from syncprof.collector.guests import Guests
    from syncprof.collector.host import Host

    door = _socket.socket(fileno=entrance) if stat.S_ISSOCK(os.fstat(entrance).st_mode) else None
    guests = Guests(door, program)
    host = Host(shared, guests)

    def goes_on() -> bool:
        guests.serve(wants_leader=not host.has_code, stops=host.stops_program)
        return True

    attend(host, shared, program, goes_on)
    os._exit(0)
