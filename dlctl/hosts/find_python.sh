# Finds the host's Python. The launcher sets $setting, $own and $own_libraries before this, and
# starts $python after it. It must run in any POSIX shell.

# Whether the path and each folder above it belong to this user or root, and are theirs alone.
only_ours() (
    path=$1
    while [ -n "$path" ]; do
        set -- "$@" "$path"
        if [ -L "$path" ]; then
            target=$(readlink "$path")
            case $target in /*) ;; *) target=${path%/*}/$target ;; esac
            only_ours "$target" || exit 1
        fi
        path=${path%/*}
    done
    # One stat for all, as each process costs milliseconds of every launch.
    facts=$(stat -c '%u %G %A' "$@" / 2>/dev/null) || exit 1
    echo "$facts" | while read -r owner group mode; do
        [ "$owner" = 0 ] || [ "$owner" = "$me" ] || exit 1
        case $mode in
            l* | d????????[tT]) ;; # a link's mode means nothing; a sticky folder guards its entries
            ????????w?) exit 1 ;;
            ?????w????) [ "$group" = root ] || [ "$group" = "$(id -un)" ] || exit 1 ;;
        esac
    done
)

# A non-interactive shell has another PATH than the one that the user knows.
from_login_shell() {
    printf '%s\n' "sh -c 'echo; echo dlctl-found:\$(command -v $1)'" |
        "${SHELL:-sh}" -l 2>/dev/null | sed -n 's/^dlctl-found://p' | grep . || command -v "$1"
}

case $setting in
    '~/'*) python=$HOME/${setting#'~/'} ;;
    */*) python=$setting ;;
    *[!A-Za-z0-9._+-]*) python= ;;
    ?*) python=$(from_login_shell "$setting") ;;
    *)
        me=$(id -u)
        if [ -x "$own" ] && only_ours "$own" &&
            { [ ! -e "$own_libraries" ] || only_ours "$own_libraries"; }; then
            python=$own
        else
            python=$(from_login_shell python3)
        fi
        ;;
esac
