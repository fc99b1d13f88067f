"""The decision runtime and the wire codec. Private: import from `laya_plugins` instead."""
