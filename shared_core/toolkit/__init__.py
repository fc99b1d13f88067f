"""What `laya_plugins` may use of the core, besides `shared_core.api`. import-linter enforces this.

Each module only re-exports names. They are grouped by subject, so that a tool loads only the
kernels that it needs. None of this is public.
"""
