"""Runs a WebAssembly program in this process, under Wasmtime."""

from __future__ import annotations

import tempfile
import threading
from pathlib import Path
from typing import Any

from tilewright.core.diagnostics import TilewrightError
from tilewright.core.packages import explaining_missing_packages

TICK = 1e-8
"""The seconds in one step of the counter in `runtime/wasi.cpp`."""
_TRAPPED = 134


@explaining_missing_packages()
def runtime() -> Any:
    import wasmtime

    return wasmtime


class WasmProgram:
    """A WASI command. It is compiled and its memory is filled once, so later runs show its real speed."""

    def __init__(self, path: Path) -> None:
        wasmtime, self._lock = runtime(), threading.Lock()
        self._engine = wasmtime.Engine()
        self._linker = wasmtime.Linker(self._engine)
        self._linker.define_wasi()
        try:
            self._module = wasmtime.Module(self._engine, path.read_bytes())
        except wasmtime.WasmtimeError as error:
            raise TilewrightError(
                f"the program cannot be loaded: {error}", remedy="Check the target's flags."
            ) from None
        self._instance: tuple[Any, Any] | None = None

    def execute(self, given: bytes) -> tuple[int, bytes, str]:
        """Gives the exit status, the output and the log."""
        wasmtime = runtime()
        with self._lock, tempfile.TemporaryDirectory(prefix="tilewright-run-") as name:
            source, output, log = (Path(name, stream) for stream in ("input", "output", "log"))
            source.write_bytes(given)
            streams = wasmtime.WasiConfig()
            streams.stdin_file, streams.stdout_file, streams.stderr_file = str(source), str(output), str(log)
            # A run that does not return leaves its stack pointer behind, so the next one starts anew.
            (store, start), self._instance = self._instance or (wasmtime.Store(self._engine), None), None
            store.set_wasi(streams)
            status, said = 0, ""
            try:
                start = start or self._linker.instantiate(store, self._module).exports(store)["_start"]
                start(store)
                self._instance = store, start
            except wasmtime.ExitTrap as ending:
                status = ending.code
            except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
                status, said = _TRAPPED, str(error)
            finally:
                store.set_wasi(wasmtime.WasiConfig())  # closes the files
            return status, output.read_bytes(), log.read_text(errors="replace") + said
