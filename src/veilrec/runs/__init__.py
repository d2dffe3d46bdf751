"""Run folders: a finished run, and the draft that becomes one."""
