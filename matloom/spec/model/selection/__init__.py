"""A model's last selection, such as top-k or non-maximum suppression, which the host computes.

The bundle's graph ends before it, in the *candidates*: the real numbers that it chooses among. Two
near scores may swap places under any rounding, so every check of accuracy is on the candidates.
"""

from .operators import ITEM as ITEM
from .operators import MEASURES as MEASURES
from .operators import MOVES as MOVES
from .operators import OPERATORS as OPERATORS
from .operators import SELECTS as SELECTS
from .program import CandidateCall as CandidateCall
from .program import Selection as Selection
from .program import candidate as candidate
from .program import check_selection as check_selection
