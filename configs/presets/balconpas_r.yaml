# BalConpas-R, which stores 300 images.
_BASE_: balconpas.yaml
CONT: {BALCONPAS: {MEMORY_IMAGES: 300}}
