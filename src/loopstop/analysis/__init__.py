"""What can be learned from saved conversations and from the store.

- Reading: `transcripts` turns a file into a `recording`, and `repeats` finds the steps that several files share.
- Replay: `replay` drives the guard over a recording, `outcomes` does so for each possible opinion, and `savings`
  adds up the results. `skipped` gives the least and the most of a saving, to replays and to reports.
- Calibration: `samples` says what each run needed, and `calibration` derives limits from that by `tolerance`.
  `limit_values` rounds and spells them.
- Reports: `reports` reads the store for the dashboard and the commands, and `judgments` has the report's statistics.

`wording` formats figures for all of them, and for the log and the webhook.
"""
