"""The sinks for other programs' formats.

`fields` cuts a result into fields of view. A format's module plans the steps that write them (`plan`), `sink` runs
those that have left no receipt, and `single_file` and `folder` guard what is there already.
"""
