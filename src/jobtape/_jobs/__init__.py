"""Jobs as a store has them: finding them, working out their states, and removing or exporting them."""
