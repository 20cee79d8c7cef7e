"""Photos with a label in each name, as in github.com/ajschumacher/imagen: `n01443537_2625_goldfish.jpg`.

The labels are ImageNet's. Their grouping is model-labelled, and leaves out those that fit no group, or several.
"""

import random

_GROUPS = {
    "Animal": """ant antelope armadillo bear bee bird butterfly camel cattle centipede dog domestic_cat dragonfly
        elephant fox frog giant_panda goldfish hamster hippopotamus horse isopod jellyfish koala_bear ladybug lion
        lizard lobster monkey otter porcupine rabbit ray red_panda scorpion seal sheep skunk snail snake squirrel
        starfish swine tick tiger turtle whale zebra""",
    "Food": """apple artichoke bagel banana bell_pepper burrito cucumber fig guacamole hamburger head_cabbage hotdog
        lemon mushroom orange pineapple pizza pomegranate popsicle pretzel strawberry""",
    "Vehicle": "airplane bicycle bus car cart golfcart motorcycle snowmobile snowplow train unicycle watercraft",
    "Instrument": """accordion banjo cello chime drum flute french_horn guitar harmonica harp maraca oboe piano
        saxophone trombone trumpet violin""",
    "Furniture": "baby_bed bench bookshelf chair filing_cabinet lamp sofa table",
    "Clothing": "bathing_cap bow_tie brassiere hat_with_a_wide_brim helmet maillot miniskirt swimming_trunks tie",
    "Tool": "axe can_opener chain_saw corkscrew hammer ladle nail power_drill screwdriver spatula strainer",
    "Appliance": """coffee_maker dishwasher electric_fan hair_dryer microwave refrigerator stove toaster vacuum
        waffle_iron washer""",
    "Electronics": """computer_keyboard computer_mouse digital_clock iPod laptop microphone printer remote_control
        tape_player tv_or_monitor""",
    "Sport": """balance_beam baseball basketball croquet_ball dumbbell golf_ball horizontal_bar ping-pong_ball puck
        punching_bag racket rugby_ball ski soccer_ball tennis_ball volleyball""",
}
GROUPS = list(_GROUPS)
_GROUP_OF = {kind: group for group, kinds in _GROUPS.items() for kind in kinds.split()}


def label(photo):
    return photo.stem.split("_", 2)[2]


def group(photo):
    return _GROUP_OF.get(label(photo))


def shuffled(folder, seed=0):
    photos = sorted(folder.glob("*.jpg"))
    random.Random(seed).shuffle(photos)
    return photos
