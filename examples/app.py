"""A tiny app with a device inside: python examples/app.py FOLDER INVITATION [ITEM ...]

Each start records the liked items, shows a list and syncs. See docs/guide/deployment.md for the server.
"""

import sys

import veilrec

folder, invitation, *liked = sys.argv[1:]

# The first start makes the keys and enrols. Later ones only open the folder.
try:
    device = veilrec.Device.join(folder, invitation)
except veilrec.VeilrecError as error:
    sys.exit(f"Could not join: {error}")
if liked:
    device.add(liked)

syncing = device.sync_in_background()
if device.status()["has_model"]:
    for item in device.recommend(top=5)["item"]:
        print("You may like", item)
else:
    print("There is no model yet.")

try:
    print(syncing.result())
except veilrec.VeilrecError as error:
    print(f"The sync will go on at the next start: {error}")
