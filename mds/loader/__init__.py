"""The one engine behind `Feed`, `batches` and the frameworks' loaders. It works on sources.

`engine` is the entry: `planning` makes a plan from the options, a `tracker` holds the position in
that plan, `reading` turns row numbers into batches, and `iterators` hand them out and count them.
"""
