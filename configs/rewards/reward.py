"""A reward: how much of the reply's wording is the reference's, less 0.5 if a filler is left in it."""
import difflib
import json
import sys

for line in sys.stdin:
    attempt = json.loads(line)  # It has prompt, completion, reference, tokens, and the data's whole row.
    words, wanted = attempt["completion"].split(), attempt["reference"].split()
    has_filler = any(word.lower().strip(",.") in ("um", "uh", "er") for word in words)
    print(difflib.SequenceMatcher(None, words, wanted).ratio() - 0.5 * has_filler, flush=True)
