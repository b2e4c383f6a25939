"""What operators read from the store. The pages, the JSON API and the commands show these same structs.

`sentences` says in words what they mean, and `remedies` finds the setting that prevents a wrong stop.
Ids are strings here, because JavaScript's numbers cannot hold 64 bits.
"""
