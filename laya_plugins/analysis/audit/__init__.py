"""Auditing a trace: verifying its hash chain, re-deciding its records, and finding a decision."""
