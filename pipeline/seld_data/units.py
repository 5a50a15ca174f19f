"""Time is counted in whole samples at 24 kHz; a label frame is 100 ms."""

RATE = 24_000
CHANNELS = 4  # of FOA, and of STARSS's MIC format
LABEL_HOP = 2_400
LABEL_RATE = RATE // LABEL_HOP
FORMATS = ("foa", "mic", "stereo")
TRACKS = 3
SPEED_OF_SOUND = 343.0
FRAME_WIDTH, FRAME_HEIGHT = 360, 180

MAX_HOURS = 48
MAX_FRAMES = MAX_HOURS * 3600 * LABEL_RATE
MAX_CLASSES = 1_000
MAX_OVERLAP = 64
