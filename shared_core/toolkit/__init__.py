"""The parts of the core that `laya_plugins` may import, besides `shared_core.api`.

import-linter enforces this. Each module only re-exports names. They are grouped by topic, so that a
tool loads only the kernels that it needs. None of this is public.
"""
