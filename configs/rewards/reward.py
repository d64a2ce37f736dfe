"""A reward: how much of the reply's wording is the reference's, less 0.5 if a filler is left in it."""
import difflib
import json
import sys

for line in sys.stdin:
    attempt = json.loads(line)  # It also has the prompt, the reasoning, the tool calls and the data's whole row.
    words, wanted = attempt["content"].split(), attempt["reference_content"].split()
    has_filler = any(word.lower().strip(",.") in ("um", "uh", "er") for word in words)
    print(difflib.SequenceMatcher(None, words, wanted).ratio() - 0.5 * has_filler, flush=True)
