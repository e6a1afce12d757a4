"""Random programs, and an oracle that says whether their rewritten forms give the right numbers.

    drawing    picks a program's types, sizes, steps and options from its number
    builder    writes it a line at a time, and keeps the lines that run
    steps      the lines, and `blocks` the branches, loops, tapes and effects around them
    networks   draws the programs from FIRST_NETWORK on: convolutions, normalisation and recurrent loops
    sums       with `structure` and `selections`, the steps that start the programs from FIRST_ALGEBRA on
    masks      the steps that start those from FIRST_MASK on
    products   how these four spell a product or a sum
    program    the result, as Python source that can be printed and run
    reference  its values in float64, with a bound for each entry
    verdict    runs the rewritten form and compares
    lists      loops over tensor lists, which are drawn and judged on their own

Apart from `forcing`, only the public interface of tf_xopt is used.
"""

from generator.verdict import END, FIRST_ALGEBRA, FIRST_MASK, FIRST_NETWORK, Verdict, back_end, judge

__all__ = ["END", "FIRST_ALGEBRA", "FIRST_MASK", "FIRST_NETWORK", "Verdict", "back_end", "judge"]
