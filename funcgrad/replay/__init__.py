"""The replay: user code runs in its own dtypes while each op is also computed in float64.

Sources enter it through `session`. It is one dispatch mode with hooks: shadows hold the float64
values, observers record, and interventions change one thing to test a cause. User code must see the
dtypes and random numbers that it would see without it.
"""
