"""Bad hosts: `exclusions` finds and avoids them, and `survey` counts how each has done, for `jobtape nodes`."""
