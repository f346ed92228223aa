"""Writing results in other programs' formats.

`fields` cuts a result into fields of view and their blocks. A format's module plans the steps that
write them, `runner` runs those that have left no receipt, and `destinations` guards what is there already.
"""
