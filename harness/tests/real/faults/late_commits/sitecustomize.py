"""Makes LMCache's server commit a store long after it has acknowledged it, as on a busy machine."""

import sys

if "kvconform_weightless.lmcache_server" in sys.orig_argv:
    from lmcache.v1.multiprocess.native_completion import DeviceHostFuncDispatcher

    start = DeviceHostFuncDispatcher.__init__
    DeviceHostFuncDispatcher.__init__ = lambda self: start(self, drain_interval_seconds=0.2)
