"""`matloom serve`: OpenAI's HTTP interface to models on one or more boards.

A request passes `access`, and `app` reads it. Its function in `endpoints` turns it into jobs, which
wait in the queue of `jobs`. Each of the `boards` has a thread, which takes jobs from there and runs
them in shared passes, through a batcher of `encoders` or of `generators`.
"""
