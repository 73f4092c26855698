"""LESSON on MiniGrid DoorKey-6x6, with the settings of minigrid_lesson_empty. Needs the minigrid extra."""

from lightrl import Recipe

recipe = Recipe.load("minigrid_lesson_empty").override({"env.source": "MiniGrid-DoorKey-6x6-v0"})
