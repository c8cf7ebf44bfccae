"""Numbered rows, and the stream that reads them as a function of the seed and the step.

    a store of tokens --windows.py or packed.py--> a RowSet --stream.py--> batches
    files of arrays   --arrays.py---------------->

To read the code, start at `stream.py`.
"""
