"""Estimators of the noise model. Start at `series` for a whole stack, and at `blind` for the choice of estimator.

The words that these modules share:

- A *run* is up to four consecutive frames. Differences within it cancel a still scene.
- A *block* is 8x8 pixels, and its *spectrum* is its 64 DCT coefficients. An *energy* is a squared coefficient.
- A *ring* is the coefficients whose two frequencies have the same sum, from 0 (the mean) to 14 (the finest detail).
- A *field* is all the blocks that are measured. Its *quiet* blocks are those that show the least of the scene.
- A *level* is a brightness, in the image's units. A *curve* is a table of the variance at each level.
- *Evidence* is a curve with the noise's spectrum. The noise model is the straight line through one or more curves.
"""
