"""The work behind `veilrec deploy`, where it joins parts that do not import each other."""
