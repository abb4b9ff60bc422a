"""As on a busy machine: LMCache's server commits a store long after it has answered it."""

import sys

if "kvconform_weightless.lmcache_server" in sys.orig_argv:
    from lmcache.v1.multiprocess.native_completion import DeviceHostFuncDispatcher

    start = DeviceHostFuncDispatcher.__init__
    DeviceHostFuncDispatcher.__init__ = lambda self: start(self, drain_interval_seconds=0.2)
