# On a tag such as v0.2.0: pushes both images and the chart, and attaches the wheel to a release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    outputs:
      version: ${{ steps.names.outputs.version }}
      registry: ${{ steps.names.outputs.registry }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Check that the tag is the project's version
        id: names
        run: |
          version=${GITHUB_REF_NAME#v}
          grep -Fx "version = \"$version\"" pyproject.toml
          grep -Fx "version: $version" charts/lockstep/Chart.yaml
          echo "version=$version" >> "$GITHUB_OUTPUT"
          echo "registry=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_OUTPUT"
      - run: pip install -c constraints.txt build && python -m build --wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel
          path: dist/*.whl

  images:
    needs: wheel
    runs-on: ubuntu-24.04
    permissions:
      contents: read
      packages: write
    strategy:
      matrix:
        target: [operator, trainer]
    env:
      TARGET: ${{ matrix.target }}
      IMAGE: ${{ needs.wheel.outputs.registry }}/lockstep-${{ matrix.target }}:${{ needs.wheel.outputs.version }}
      TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - name: Make room for CUDA's libraries
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android
      - run: docker build --target "$TARGET" --tag "$IMAGE" .
      - run: docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
      - run: docker push "$IMAGE"

  publish:
    needs: [wheel, images]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      VERSION: ${{ needs.wheel.outputs.version }}
      REGISTRY: ${{ needs.wheel.outputs.registry }}
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - uses: actions/download-artifact@v4
        with:
          name: wheel
          path: dist
      - name: Point the chart and the manifests at the pushed images
        run: |
          sed -i -E "s#lockstep-(operator|trainer):$VERSION#$REGISTRY/&#" \
            charts/lockstep/values.yaml manifests/install.yaml
      - run: helm package charts/lockstep --destination dist
      - run: helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$GH_TOKEN"
      - run: helm push "dist/lockstep-$VERSION.tgz" "oci://$REGISTRY/charts"
      - run: |
          gh release create "$GITHUB_REF_NAME" --notes-file CHANGELOG.md \
            dist/* manifests/prerequisites.yaml manifests/install.yaml
