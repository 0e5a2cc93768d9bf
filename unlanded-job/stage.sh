# stage.sh FOLDER: copy all that the job needs into it.
set -e; cd "$(dirname "$0")/.."; mkdir -p "$1"
git ls-files miralib | grep -v '^miralib/weights/' | tar cT - | tar xC "$1"
mkdir -p "$1/miralib/weights"; cp miralib/weights/{codec.safetensors,model.json,SHA256SUMS} "$1/miralib/weights"
cp unlanded-job/{job.py,lib.py,run.sh,recipe.json} "$1"
