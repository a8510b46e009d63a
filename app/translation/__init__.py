"""What a translation does to a segment before the model and after it.

`languages` knows what a model translates between, and `detection` what a text is in.
`kept` sets aside what is not prose, and `cutting` cuts the rest into sentences. A `sentence` is
read by the model with stand-ins and without tags. In its output the stand-ins are replaced, and
`alignment` finds the words that each tag goes around.
"""
