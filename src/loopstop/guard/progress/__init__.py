"""Describes what each step brought. The signals decide what to do about it.

`assess` compares a step with what its lineage has `seen`. `plans` reads the call, `content` and `failures` read the
result, and `table` names the kind of step. The outcome is stored as one of the `assessments`.
"""
