"""An attack in one file: fake users who copy real histories, and add the target.

veilrec --plugin examples/plugins/copycat.py attack synthetic --attack copycat --out run
"""

from veilrec.simulations.attacks.base import Attack


class Copycat(Attack):
    name = "copycat"

    def profiles(self, count, rng):
        """The honest client code reports these. To forge the reports themselves, override `forge`."""
        copied = self.leaked[rng.integers(self.leaked.shape[0], size=count)].tolil().rows
        return self.histories([self.target, *rng.permutation(items)[: self.fillers]] for items in copied)
