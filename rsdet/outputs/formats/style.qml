<!DOCTYPE qgis PUBLIC 'http://mrcc.com/qgis.dtd' 'SYSTEM'>
{#- A QGIS layer style: an outline for each class, dotted once rejected and thick once accepted. #}
{%- macro outline(name, colour) %}
      <symbol type="fill" name="{{ name }}" alpha="1">
        <layer class="SimpleFill" enabled="1">
          <Option type="Map">
            <Option type="QString" name="color" value="{{ colour | join(',') }},0"/>
            <Option type="QString" name="outline_color" value="{{ colour | join(',') }},255"/>
            <Option type="QString" name="outline_width" value="0.4"/>
            <Option type="QString" name="outline_width_unit" value="MM"/>
          </Option>
          <data_defined_properties>
            <Option type="Map">
              <Option type="Map" name="properties">
                <Option type="Map" name="outlineStyle">
                  <Option type="bool" name="active" value="true"/>
                  <Option type="int" name="type" value="3"/>
                  <Option type="QString" name="expression" value="if(review = 'rejected', 'dot', 'solid')"/>
                </Option>
                <Option type="Map" name="outlineWidth">
                  <Option type="bool" name="active" value="true"/>
                  <Option type="int" name="type" value="3"/>
                  <Option type="QString" name="expression" value="if(review = 'accepted', 0.9, 0.4)"/>
                </Option>
              </Option>
              <Option type="QString" name="type" value="collection"/>
            </Option>
          </data_defined_properties>
        </layer>
      </symbol>
{%- endmacro %}
<qgis version="3.22" styleCategories="Symbology|Fields|Forms">
  <renderer-v2 type="categorizedSymbol" attr="{{ field }}">
    <categories>
      {%- for value in colours if value in present %}
      <category value="{{ value }}" label="{{ value }}" symbol="{{ loop.index }}" render="true"/>
      {%- endfor %}
      <category value="" label="other" symbol="0" render="true"/>
    </categories>
    <symbols>
      {%- for value in colours if value in present %}{{ outline(loop.index, colours[value]) }}{% endfor %}
      {{- outline(0, (200, 200, 200)) }}
    </symbols>
  </renderer-v2>
  <fieldConfiguration>
    <field name="class">
      <editWidget type="UniqueValues">
        <config><Option type="Map"><Option type="bool" name="Editable" value="true"/></Option></config>
      </editWidget>
    </field>
    <field name="review">
      <editWidget type="ValueMap">
        <config>
          <Option type="Map">
            <Option type="List" name="map">
              {#- The first value is QGIS's code for NULL. #}
              <Option type="Map"><Option type="QString" name="not reviewed" value="{2839923C-8B7D-419E-B84B-CA2FE9B80EC7}"/></Option>
              <Option type="Map"><Option type="QString" name="accepted" value="accepted"/></Option>
              <Option type="Map"><Option type="QString" name="rejected" value="rejected"/></Option>
            </Option>
          </Option>
        </config>
      </editWidget>
    </field>
  </fieldConfiguration>
  <layerGeometryType>2</layerGeometryType>
</qgis>
