"""The dataset format's values of a mask. Scenery is 0, and car `i` is `FIRST_CAR_LABEL + i`."""

BALL_LABEL, FIRST_CAR_LABEL, HUD_LABEL = 1, 2, 6
