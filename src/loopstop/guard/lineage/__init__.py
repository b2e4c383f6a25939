"""Which run a request belongs to.

A session is what shares a name, or else one conversation. A lineage is one agent's line of work in it, known by the
answers that it continues. A run is one task of a lineage.

`stored` has what is kept of these. `linking` finds the turn that a request continues: by `matching` its history, over
`bridges` where that no longer has our answer, and across the `rotation` of a subscription's token. `position` then
places the request in a run, and `estimates` says what it is likely to cost.
"""
